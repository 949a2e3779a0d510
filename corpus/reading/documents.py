"""From a record to the text of its document."""

from corpus.reading import record_shapes as shapes
from corpus.reading.conversations import to_messages
from corpus.reading.records import Fields, UnknownShape, joined


def to_texts(record: Fields, text_field: str | None) -> list[str]:
    """The text of a record's one document or, if it is a conversation, of each turn."""
    if text_field:
        value = record[text_field]
        lines = value if isinstance(value, list) else [value]
        return [joined(*lines, field=text_field)]

    readers = [read for names, read in shapes.TEXT_SHAPES if names <= record.keys()]
    if _is_conversation(record, has_text_shape=bool(readers)):
        return [message.content for message in to_messages(record)]
    if readers:
        texts = {read(record) for read in readers}
    else:
        names = [name for name in shapes.CHINESE_TEXT if name in record]
        texts = {joined(record.text("标题"), record.text(name)) for name in names}
    if not texts or len(texts - {""}) > 1:
        raise UnknownShape("the text field is unclear", record.found())
    return [max(texts)]  # the one that is not empty


def _is_conversation(record: Fields, has_text_shape: bool) -> bool:
    if "text" in record:
        return False
    shape = shapes.chat_shape(record)
    if has_text_shape:  # "completion" is a document, unless it has a "prompt" beside it
        return shape in shapes.PAIRS
    return bool(shape or shapes.chosen_field(record))
