"""All that older runs need of corpus/. A run records its revision, and reads by those rules to its end."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    """Each is on for a new run. To change how files are read, add one, and raise DATA_VERSION in rows.py."""

    separates_entries: bool  # each entry of --data has its own splits, hold-out and packing
    checks_chats: bool  # for other models' markers, lists of tools, lost text and the chat template


def rules_of(revision: int) -> Rules:
    return Rules(
        separates_entries=revision >= 2,
        checks_chats=revision >= 2,
    )
