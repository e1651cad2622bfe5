"""Says why a node is suspect."""

from agent.model.inventory import SuspectNode
from agent.model.values import counted


def node_evidence(node: SuspectNode) -> str:
    sentences = []
    if node.gpu_faults:
        sentences.append(f"{counted(node.gpu_faults, 'job')} failed with a GPU fault on it.")
    if node.attempts:
        causes = ", ".join(f"{count} {cause}" for cause, count in node.causes.items())
        sentences.append(
            f"{sum(node.causes.values())} of its last {node.attempts} jobs failed, for "
            f"{node.users} people. Causes: {causes}."
        )
    if node.attempts_elsewhere:
        share = node.failed_elsewhere / node.attempts_elsewhere
        sentences.append(f"On other nodes, {share:.0%} of jobs failed this week.")
    return " ".join([*sentences, f"See {', '.join(node.job_ids)}."])
