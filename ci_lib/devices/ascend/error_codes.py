"""Ascend's error codes, each explained in a line."""

from __future__ import annotations

import re

from ci_lib.devices.family import Explanation

_RETRY = "Retry once earlier jobs have left the chip."
_REPAIR = "Check the chip with `npu-smi info`, and take it out of service if this recurs."
_PEERS = "Check that every rank reaches the same collective; if so, check the links."
_KERNEL = "Rerun with ASCEND_LAUNCH_BLOCKING=1 to find the operator."

_STILL_TAKEN = {
    "EJ0001": f"HCCL's helper on the chip did not start. {_RETRY}",
    "EL0005": f"A resource of the chip is busy. {_RETRY}",
    "E30003": f"The chip has too many processes. {_RETRY}",
    "E39004 E39005 E39006 E39007 507033": f"The chip failed to start. {_RETRY}",
}

_INFRASTRUCTURE = {
    "EJ0003 EI0019": "A port that HCCL needs is taken. Retry, or stop the job that holds it.",
    "-8005 -8020": "Another container holds the chip. Stop that container, even if it is idle.",
    "EJ0002 EI0013 507056": f"A link between chips is down or faulty. {_REPAIR}",
    "507010": f"The chip's heartbeat stopped. {_REPAIR}",
    "507053 507054 507055": f"The chip's memory is faulty, or suspected to be. {_REPAIR}",
    "507899": f"The driver had an internal error. {_REPAIR}",
    "507901": f"The channel between host and chip closed. {_REPAIR}",
}

# Faults of the test or its settings, and those that could be either: a retry must not hide them.
_OTHER = {
    "EL0001 207004": "No chip is usable. Check that the test gives ASCEND_RT_VISIBLE_DEVICES ascending ids; "
    "if so, check `npu-smi info`.",
    "EI0020": "Two HCCL processes use one chip, and so its port 16666. Give each its own chip, or set "
    "HCCL_NPU_SOCKET_PORT_RANGE=auto.",
    "EI0001 EE2002": "An environment variable has a bad value. Check the HCCL_* and ASCEND_* settings.",
    "EI0004 EI0014 EI0016 EI0017": "The rank table or an HCCL setting is wrong. Correct the one named.",
    "EI0008": "The ranks run different versions of HCCL. Give them all one CANN.",
    "EE1015": "The driver is too old for this CANN. Update the host's driver.",
    "507008": "The chip's model is not recognised. Install the CANN packages made for it.",
    "EL0002 107001": "The device id is not valid. Ids count from 0 within the chips that a test is given.",
    "EL0007 207006": "Access to the chip was denied. Join the group that owns /dev/davinci*.",
    "EI0006 EI0015": f"The ranks timed out finding each other. {_PEERS}",
    "EI0002 EE1002 507046 507048": f"A wait for the chip or a peer timed out. {_PEERS}",
    "EI0010 EI0012 507057": "A transfer between chips failed. Look for a failed peer, then check the links.",
    "EL0004 EI0007 EI0011 207001 207018": "Memory ran out. Use less, or look for other jobs on the chip.",
    "507014 507017 507034": f"A kernel timed out. {_KERNEL}",
    "EI0003": "A collective got a bad argument. Check its dtype, count, root and operation.",
    "EI0005": "The ranks disagree on a collective's arguments. Give them one shape, dtype and operation.",
    "EZ1001": "An operator got a bad argument. Check the shapes and dtypes of its inputs.",
    "507011 507015 507018 507035": f"A model or kernel raised an exception. {_KERNEL}",
}

EXPLANATIONS = {
    code: Explanation(f"Ascend error {code}: {text}", table is not _OTHER, table is _STILL_TAKEN)
    for table in (_STILL_TAKEN, _INFRASTRUCTURE, _OTHER)
    for codes, text in table.items()
    for code in codes.split()
}

# A number is a code only after words that say so. The others are known by their punctuation:
# "EI0006: ...", "EI0006[PID: 7] ..." and "Some_Name(EI0006): ...".
_CODE = re.compile(
    r"""\b(?i:error[ _]?code|runtime[ ]result|ret(?=[ ]is)) (?:[ ]is)? [ :=\[]+ (-?\w+)\b(?!\.\d)
        | (?<![\w./-]) (E[A-Z\d]\d{4}) (?=[:)\[])""",
    re.VERBOSE,
)


def explain(text: str) -> Explanation | None:
    """Explain the first known code in a traceback or in a rank's output."""
    codes = [found[1] or found[2] for found in _CODE.finditer(text)]
    if "port[16666] fail" in text:  # older CANN says so only in its log, with no code
        codes.append("EI0020")
    return next((EXPLANATIONS[code] for code in codes if code in EXPLANATIONS), None)
