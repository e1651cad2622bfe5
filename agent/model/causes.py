"""The one table of root causes: the first thing that went wrong in a failed job.

A job's own output and a platform's message are both read with `cause_in`.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from agent.model.states import Described, FailureReason


class About(NamedTuple):
    title: str
    advice: str
    words: str = ""  # a pattern for the messages that show it, in any case
    reason: FailureReason = FailureReason.ERROR_EXIT


class RootCause(Described):
    """A message that fits several has the first."""

    about: About

    GPU_FAULT = (
        "gpu_fault",
        About(
            "A GPU is faulty or missing",
            "Tell the operator which node it was, and resume on another.",
            r"uncorrectable (?:ecc|nvlink)|\becc (?:error|uncorrectable)|double.bit ecc|\bxid\b"
            r"|fallen off the bus|gpu is lost|requires reset|chip.fault|gpu hang"
            r"|no cuda gpus are available|no cuda-capable device|no hip gpus are available"
            r"|busy or unavailable|cuda unknown error|unable to determine the device handle"
            r"|invalid access of peer gpu memory|no gpus? found|cuda driver initialization failed"
            r"|error from cudagetdevicecount",
            FailureReason.HARDWARE,
        ),
    )
    GPU_MEMORY = (
        "gpu_memory",
        About(
            "Out of GPU memory",
            "Lower the batch size or the sequence length, or shard the model over more GPUs.",
            r"\b(?:cuda|hip|[gnx]pu|mps|device)\b.{0,40}out.of.(?:device )?memory"
            r"|(?:torch|cuda)\.outofmemoryerror|_status_alloc_failed|cudaerrormemoryallocation"
            r"|resource_?exhausted.{0,60}(?:memory|alloc|graph execution)|oom when allocating"
            r"|out of memory (?:while trying to allocate|allocating)",
            FailureReason.OUT_OF_MEMORY,
        ),
    )
    HOST_MEMORY = (
        "host_memory",
        About(
            "Out of host memory",
            "Ask for more memory, or use fewer data-loading workers.",
            r"oom.?kill|\b_?(?:array)?memoryerror|bad_alloc|(?:cannot|can't) allocate memory"
            r"|defaultcpuallocator|out of memory: kill|exceeded (?:\w+ )?memory limit"
            r"|(?:insufficient|out of) shared memory|node running low on memory"
            r"|^it ran out of memory$",
            FailureReason.OUT_OF_MEMORY,
        ),
    )
    DISK_FULL = (
        "disk_full",
        About(
            "A disk or quota is full",
            "Free some space or write elsewhere, and check that the last checkpoint is whole.",
            r"no space left|disk quota exceeded|not enough (?:free )?disk space"
            r"|filesystemquota"
            r"|disk is full|pytorchstreamwriter failed writing|unexpected pos \d+ vs",
        ),
    )
    ENVIRONMENT = (
        "environment",
        About(
            "Its software environment is incomplete",
            "Install what is missing, or load modules and builds that fit this node's GPUs.",
            r"modulenotfounderror|importerror|no module named|command not found|undefined symbol"
            r"|cannot open shared object|glibc(?:xx)?_[\d.]+' not found|no kernel image"
            r"|driver .{0,30}(?:too old|insufficient)|found no nvidia driver|execve\(\)"
            r"|not compiled with cuda|unsupported toolchain|packagenotfounderror"
            r"|distributionnotfound|error building extension|cuda_home|bad interpreter"
            r"|doesn't have \w+ built in|mismatches the version|binary incompatibility"
            r"|only supports \w+ gpus|(?<=error: )failed to import",
        ),
    )
    CUDA_ERROR = (
        "cuda_error",
        About(
            "A CUDA error",
            "Check its indices and labels. CUDA_LAUNCH_BLOCKING=1 shows the call that failed.",
            r"(?<!unhandled )\b(?:cuda|hip|cudnn|cublas) (?:runtime )?error|device-side assert"
            r"|illegal memory access|cu(?:blas|dnn|solver|sparse)_status_|cuda_error_"
            r"|unspecified launch failure|memory access fault by gpu|cuda failure",
        ),
    )
    PERMISSION = (
        "permission",
        About(
            "Permission was denied",
            "Check who owns the path, and whether the compute nodes may write there.",
            r"permissionerror|permission denied|read-only file system|operation not permitted",
        ),
    )
    MISSING_FILE = (
        "missing_file",
        About(
            "A file is missing",
            "Check the path and the working folder, and that the compute nodes can see them.",
            r"filenotfounderror|no such file or directory|notadirectoryerror"
            r"|(?:file|path|directory|folder)\b.{0,300} (?:does not|doesn't) exist"
            r"|no file named|does not appear to have a file named",
        ),
    )
    COMMUNICATION = (
        "communication",
        About(
            "Its ranks lost touch with each other",
            "Look for a rank that hung or died. If there is none, try again, and tell the "
            "operator if it recurs.",
            r"nccl.{0,80}(?:error|time.?out|timed out|abort)|collective operation timeout"
            r"|\bgloo\b.{0,200}(?:error|timed out|closed|reset|failed)|hccl.{0,40}(?:error|timeout)"
            r"|rendezvous(?:\w*error| (?:failed|timed))|dist(?:backend|network|store)error"
            r"|socket timeout|address already in use"
            r"|(?<!104\] )(?<!104, ')connection (?:closed|reset) by peer"  # but not Python's own
            r"|(?:client|server) socket has|store.based barrier|monitoredbarrier",
        ),
    )
    DIVERGED = (
        "diverged",
        About(
            "Its loss stopped being finite",
            "Resume from a checkpoint before that, with a lower learning rate or clipping.",
            r"loss.{0,40}\b(?:nan|inf|infinite|not finite|exploding)\b|nan.?error|\bnan.?loss"
            r"|\b(?:nan|non-finite)\b.{0,40}(?:loss|grad)|loss scale (?:already at min|reached)"
            r"|returned nan values",
        ),
    )
    CRASH = (
        "crash",
        About(
            "A process crashed",
            "Run it with PYTHONFAULTHANDLER=1 to see where, and check its native libraries.",
            r"segmentation fault|bus error|core dumped|illegal instruction|\baborted$"
            r"|floating point exception|sig(?:segv|abrt|bus|ill|fpe)\b|signal:? (?:4|6|7|8|11)\b",
        ),
    )
    KILLED = (
        "killed",
        About(
            "A process was killed",
            "Check its memory use first: the kernel kills without a word when that runs out.",
            r"\bkilled$|sig(?:kill|term|hup|int)\b|signal:? (?:1|2|9|15|killed|terminated)\b"
            r"|^keyboardinterrupt|abruptly (?:died|while)|worker .{0,40}exited unexpectedly",
        ),
    )
    EXCEPTION = (
        "exception",
        About(
            "An exception was not caught",
            "Read its traceback in the job's output, mend the code or its input, and try again.",
            r"\b(?-i:[A-Z]\w+(?:Error|Exception)): ",
        ),
    )
    TIME_LIMIT = (
        "time_limit",
        About(
            "It reached its time limit",
            "If it has more to do, resume from a checkpoint, or ask for longer.",
            r"\bjob ?timeout",
            FailureReason.TIME_LIMIT,
        ),
    )
    PREEMPTED = (
        "preempted",
        About(
            "It was preempted",
            "Resume from a checkpoint, or let the platform requeue it next time.",
            reason=FailureReason.PREEMPTED,
        ),
    )
    NODE_FAILURE = (
        "node_failure",
        About(
            "A node failed",
            "Tell the operator which node failed, and resume from a checkpoint.",
            reason=FailureReason.HARDWARE,
        ),
    )
    UNKNOWN = (
        "unknown",
        About("The cause is not known", "Read the end of the job's own log for the first error."),
    )


# The causes by which a scheduler ends a job, by the reason that it gives.
SCHEDULERS_CAUSE = {
    cause.about.reason: cause
    for cause in (RootCause.TIME_LIMIT, RootCause.PREEMPTED, RootCause.NODE_FAILURE)
}
# These decide who hears of a failure. Any other cause may concern the owner's team as well.
OF_HARDWARE = (RootCause.GPU_FAULT, RootCause.NODE_FAILURE)
OWNERS_OWN = (
    RootCause.EXCEPTION,
    RootCause.GPU_MEMORY,
    RootCause.HOST_MEMORY,
    RootCause.ENVIRONMENT,
    RootCause.MISSING_FILE,
    RootCause.PERMISSION,
    RootCause.CUDA_ERROR,
    RootCause.DIVERGED,
)

_PATTERNS = [
    (each, re.compile(each.about.words, re.IGNORECASE)) for each in RootCause if each.about.words
]


@lru_cache(maxsize=256)  # a scheduler has only a few messages
def cause_in(message: str) -> RootCause:
    return next((cause for cause, words in _PATTERNS if words.search(message)), RootCause.UNKNOWN)
