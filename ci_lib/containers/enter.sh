#!/bin/sh
# Runs a command in a job's container, in CANN's environment. Images set that up in their entry
# point, which only a container's first process goes through.

if [ -z "${BASH_VERSION:-}" ] && command -v bash >/dev/null; then
    exec bash "$0" "$@" # CANN's scripts need it
fi

# The host says when it is listening: the SDK loses what arrives along with the engine's reply.
read -r _

use_cann() {
    for script in /usr/local/Ascend/ascend-toolkit/set_env.sh /usr/local/Ascend/cann/set_env.sh; do
        if [ -f "$script" ]; then
            . "$script" >&2 </dev/null
            break
        fi
    done
    driver=/usr/local/Ascend/driver/lib64
    if [ -d $driver ]; then
        export LD_LIBRARY_PATH="$driver:$driver/common:$driver/driver${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    fi
}
use_cann

export PYTHONPATH="${0%/containers/*}/worker/site${PYTHONPATH:+:$PYTHONPATH}"
exec "$@"
