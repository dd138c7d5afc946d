"""Parses a protobuf message, having read from its bytes what that will cost.

Parsing holds the GIL, and an empty field of two bytes becomes an object of a hundred.
"""

from dataclasses import dataclass

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from serve.errors import InvalidArgument
from serve.tasks.validation import MAX_TEXT_BYTES

MAX_FIELDS = 100_000
MAX_PACKED_INTEGER_BYTES = 16 << 20

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_PLAIN_BYTES = (FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE)


class TooManyFields(InvalidArgument):
    pass


def parse(data: bytes, descriptor: Descriptor, max_fields: int = MAX_FIELDS) -> tuple[Message, int]:
    """The message, and the bytes that it takes together with the values that are read out of it.

    Raises InvalidArgument for one that is malformed or over the limits.
    """
    try:
        size = _weigh(data, descriptor, max_fields)
        return GetMessageClass(descriptor).FromString(data), size
    except DecodeError:
        raise InvalidArgument(f"The message is not a valid {descriptor.full_name}") from None


def _weigh(data: bytes, descriptor: Descriptor, max_fields: int) -> int:
    tally = _Tally(data, max_fields)
    tally.add_message(descriptor, 0, len(data))
    for what, size, limit in [
        ("text", tally.text_bytes, MAX_TEXT_BYTES),
        ("packed integers", tally.integer_bytes, MAX_PACKED_INTEGER_BYTES),
    ]:
        if size > limit:
            raise InvalidArgument(
                f"The message has {size} bytes of {what}, and the limit is {limit}"
            )
    # A byte of text can become four, and a byte of integers eight, in an array that doubles.
    return 2 * len(data) + 128 * tally.fields + 3 * tally.text_bytes + 16 * tally.integer_bytes


@dataclass(slots=True)
class _Tally:
    data: bytes
    max_fields: int
    fields: int = 0
    text_bytes: int = 0
    integer_bytes: int = 0

    def add_message(self, descriptor: Descriptor, at: int, end: int) -> None:
        while at < end:
            self.fields += 1
            if self.fields > self.max_fields:
                raise TooManyFields(f"The message has more than {self.max_fields} fields")
            tag, at = self._varint(at)
            number, wire_type = divmod(tag, 8)
            if wire_type == _VARINT:
                _, at = self._varint(at)
            elif wire_type in (_FIXED32, _FIXED64):
                at += 4 if wire_type == _FIXED32 else 8
            elif wire_type == _DELIMITED and number < 2**29:
                length, start = self._varint(at)
                at = start + length
                if at <= end and (field := descriptor.fields_by_number.get(number)):
                    self._add_delimited(field, start, at)
            else:
                raise DecodeError
        if at > end:
            raise DecodeError

    def _add_delimited(self, field: FieldDescriptor, start: int, end: int) -> None:
        if field.message_type:
            self.add_message(field.message_type, start, end)
        elif field.type == FieldDescriptor.TYPE_STRING:
            self.text_bytes += end - start
        elif field.type not in _PLAIN_BYTES:
            self.integer_bytes += end - start

    def _varint(self, at: int) -> tuple[int, int]:
        """The value, and where it ends."""
        value = 0
        for n, byte in enumerate(self.data[at : at + 10]):
            value |= (byte & 0x7F) << (7 * n)
            if byte < 0x80:
                return value, at + n + 1
        raise DecodeError
