# torch and torch_npu on Huawei's CANN image, for x86-64 and Arm. The host brings the driver.
# docs/images.md explains the arguments.
ARG BASE_REGISTRY=""
ARG CANN_IMAGE=ascendai/cann
ARG CANN_TAG
ARG CHIP
ARG OS=ubuntu22.04
ARG PYTHON=3.11
FROM ${BASE_REGISTRY}${CANN_IMAGE}:${CANN_TAG}-${CHIP}-${OS}-py${PYTHON} AS base

# Mirror settings, wheels and credentials stay in this stage, which is no part of the image.
FROM base AS packages
ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_TRUSTED_HOST PIP_NO_INDEX PIP_FIND_LINKS PIP_CERT
ARG TORCH
ARG TORCH_NPU
ARG PACKAGES=""
WORKDIR /context
COPY . .
# CANN's compiler uses the base's own packages, so the environment sees them.
# torch_npu refuses a CUDA build of torch, which on x86-64 is the one without +cpu.
# Some of its wheels do not declare all that they, torchair and their test helpers import.
RUN python3 -m venv --system-site-packages /venv \
    && if [ "$(uname -m)" = x86_64 ]; then build=+cpu; else build=""; fi \
    && if ! /venv/bin/pip install --no-cache-dir "torch==$TORCH$build" "torch-npu==$TORCH_NPU" \
        numpy pytest pyyaml protobuf packaging expecttest $PACKAGES; then \
        echo "If torch $TORCH$build was not found, set PIP_EXTRA_INDEX_URL to PyTorch's CPU index."; exit 1; \
    fi

FROM base
COPY --from=packages /venv /venv
ENV PATH=/venv/bin:$PATH
