"""Restart: the notes, the newest whole checkpoint, and the steps after it."""

from gauss.node import diagnosis, notes
from gauss.node.checkpointer import Checkpointer
from gauss.node.context import Context, log
from gauss.node.instances import Instances


def recover(context: Context, instances: Instances, checkpointer: Checkpointer) -> None:
    replica, journal = context.replica, context.journal
    for topic, data in journal.take_notes():
        if topic == notes.LINK:
            context.chain.adopt(notes.decode_link(data))
        elif topic == notes.EVIDENCE:
            evidence = notes.decode_evidence(data)
            context.evidence[evidence.key] = evidence
        elif topic == notes.SIGNATURE:
            seen = notes.decode_seen(data)
            context.seen[seen.key] = seen
        elif topic.startswith(notes.ENGINE):
            instances.dormant[topic].append(data)
    checkpointer.load()
    context.history.restart(replica.header)
    while not replica.lacks and (found := journal.step_and_bodies(replica.header.height + 1)):
        step, bodies = found
        entries = [entry for entry in bodies if entry is not None]
        if len(entries) < len(step.commit.entries):
            log.warning("the log is damaged at height %d; fetching the rest from peers", step.header.height)
            break
        if context.execute(step.commit, entries) is None:
            break
        context.history.append(step.header, step.header.digest())
        if replica.header != step.header:
            context.halt(diagnosis.diverged(journal, step.header.height, "this node's own earlier run"))
            break
        if replica.take_checkpoint(context.world.checkpoint_bytes):
            checkpointer.take()
