"""How processes at any depth of a gang find it. Every one of them imports this, so it stays tiny."""

GANG_VARIABLE = "CI_LIB_GANG"  # its scratch folder
PORTS_VARIABLE = "CI_LIB_PORTS"  # the base of its port block
FIRST_NODE_VARIABLE = (
    "CI_LIB_FIRST_NODE"  # if it spans nodes: node 0's address and port block, as ADDRESS:BASE
)
LEASE_VARIABLE = "CI_LIB_LEASE"  # its devices, as NAME=MASK
KEEPER_VARIABLE = "CI_LIB_KEEPER"  # the pid at the root of its process tree
SEED_VARIABLE = "CI_LIB_SEED"
CELL_VARIABLE = "CI_LIB_CELL"  # its id; with none named, the backend and the device
INPUTS_VARIABLE = "CI_LIB_INPUTS"  # under `--affected`, the folder in which processes log their inputs
ORIGINS_VARIABLE = "CI_LIB_ORIGINS"  # in a trial of `bisect`: the project's folder, a newline, and the log
ORIGINS_LOG = "origins.log"  # in the job's results
ACCESSES_VARIABLE = "CI_LIB_ACCESSES"  # under `--watch`, the log of the files that processes read and write
ACCESSES_LOG = "accesses.log"  # in the job's results
RECORD_VARIABLE = "CI_LIB_RECORD_BASELINES"

# Real-time signals, which tests do not use.
STACK_SIGNAL = 47  # write the Python stack to the stack file
WAIT_SIGNAL = 48  # tell the ledger what the main thread is waiting for
HANDOVER_SIGNAL = 49  # adopt the standby of a launcher that is about to exit


def stack_file(gang: str, pid: int) -> str:
    return f"{gang}/stack.{pid}"


def ledger_file(gang: str) -> str:
    return f"{gang}/ledger"


def programs_file(gang: str) -> str:
    """This file has the ledger's entries about subprocesses that have done nothing to be judged."""
    return f"{gang}/programs"


def turns_file(gang: str) -> str:
    """This file grows when a test begins, so that ranks which outlive a test can tell."""
    return f"{gang}/turns"


def intact_file(gang: str) -> str:
    """A process that cannot write its evidence removes this, which needs no room and no descriptor."""
    return f"{gang}/intact"


def finished_tests_file(gang: str, pid: int) -> str:
    """This file lists the tests that a rank of torch's continuous harness has finished."""
    return f"{gang}/finished.{pid}"


def build_locks_file(gang: str) -> str:
    """This file lists the locks that the gang's processes have taken to build torch extensions."""
    return f"{gang}/build-locks"


def worlds_file(gang: str) -> str:
    """This file lists the logs in which the gang's ranks record their collectives."""
    return f"{gang}/worlds"


def ignore_collectives_file(gang: str) -> str:
    """If this file exists, the gang's ranks record no collectives."""
    return f"{gang}/ignore-collectives"


def check_races_file(gang: str) -> str:
    """If this file exists, the gang's processes look for races."""
    return f"{gang}/check-races"


def in_flight_files(gang: str, pid: int) -> tuple[str, str]:
    """Opening the first, a FIFO, asks a rank what exception it is handling. The second is the answer."""
    return f"{gang}/question.{pid}", f"{gang}/answer.{pid}"


def import_log_file(gang: str) -> str:
    return f"{gang}/imports"


def learned_file(gang: str) -> str:
    """This file has what the job knows of imports. Without it, the gang's children start cold."""
    return f"{gang}/learned"


def shared_ports_file(gang: str) -> str:
    """This file lists the fixed ports that were moved because another gang uses them."""
    return f"{gang}/shared-ports"


def claimed_ports_file(gang: str) -> str:
    return f"{gang}/claimed-ports"


def literal_ports_file(gang: str) -> str:
    """If it exists, no fixed port is moved, since other nodes could not follow that."""
    return f"{gang}/literal-ports"


def waits_for_ports_file(gang: str) -> str:
    """If it exists, a server waits for a fixed port that another gang uses, and is not moved."""
    return f"{gang}/waits-for-ports"


def awaited_file(gang: str, pid: int) -> str:
    """It exists while the parent of this child waits for it to exit."""
    return f"{gang}/awaited.{pid}"


def cache_folder(gang: str, variable: str) -> str:
    """It is the gang's own place for the compile cache that this variable moves."""
    return f"{gang}/cache/{variable.lower()}"


def stops_folder(gang: str) -> str:
    """It has an entry for each thread that is stopped in a debugger."""
    return f"{gang}/stops"


def debugged_rank_file(gang: str) -> str:
    """This link names the first rank that has stopped in pdb."""
    return f"{gang}/debugged-rank"


def complaints_file(gang: str) -> str:
    """This file lists the patches that could not be made."""
    return f"{_job_folder(gang)}/complaints"


def project_file(gang: str) -> str:
    """This file has the path of the project's root."""
    return f"{_job_folder(gang)}/project"


def terminal_file(gang: str) -> str:
    """If this file exists, it says how to open the caller's terminal, and who may."""
    return f"{_job_folder(gang)}/terminal"


def kernels_link(gang: str) -> str:
    """If this link exists, it names the folder in which compiled kernels outlast the job."""
    return f"{_job_folder(gang)}/kernels"


def _job_folder(gang: str) -> str:
    """It is above the numbered gangs."""
    job, _, name = gang.rpartition("/")
    return job if name.isdecimal() else gang
