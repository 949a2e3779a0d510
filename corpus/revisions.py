"""All that older runs need of corpus/. A run records its revision, and reads by those rules to its end."""

from dataclasses import dataclass

from corpus.rows import DATA_VERSION


@dataclass(frozen=True)
class Rules:
    """Each is on for a new run. To change how files are read, add one, and raise DATA_VERSION in rows.py."""

    # Revision 2.
    separates_entries: bool  # each entry of --data has its own splits, hold-out and packing
    checks_chats: bool  # for other models' markers, lists of tools, lost text and the chat template
    # Revision 3.
    spares_notes: bool  # text files are a data set's splits only in a data set's own layout
    refuses_misreads: bool  # misnamed JSON, a lopsided split, alternative replies, placeholders
    mixes_layouts: bool  # named fields apply only to the records that have them
    pools_small_entries: bool
    adopts_system: bool  # a system prompt that all the records share becomes the model's default


def rules_of(revision: int) -> Rules:
    return Rules(
        separates_entries=revision >= 2,
        checks_chats=revision >= 2,
        spares_notes=revision >= 3,
        refuses_misreads=revision >= 3,
        mixes_layouts=revision >= 3,
        pools_small_entries=revision >= 3,
        adopts_system=revision >= 3,
    )


LATEST = rules_of(DATA_VERSION)
