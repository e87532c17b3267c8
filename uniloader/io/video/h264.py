"""What can be told of an H.264 packet, or spared in it, without decoding."""

from collections.abc import Iterator

_SLICE, _IDR_SLICE, _I_SLICE = 1, 5, 2  # two types of NAL unit and a type of slice
# The first is enough for a frame with all 32 references, each moved and weighted. The second has none.
_HEADER_BYTES = {_SLICE: 512, _IDR_SLICE: 64}


def is_intra(packet: bytes, extradata: bytes | None) -> bool:
    """Whether the packet's first slice needs no earlier frame.

    FFmpeg flags H.264's true keyframes and those that only begin a gradual refresh alike.
    """
    width = _length_width(extradata)
    for unit in _units(packet, width) if width else packet.split(b"\0\0\1")[1:]:
        kind = _kind(unit)
        if kind == _IDR_SLICE:
            return True
        if kind == _SLICE:
            # Two Exp-Golomb numbers: the first macroblock, which is 0 and so one bit, and the slice's type.
            bits = "".join(f"{byte:08b}" for byte in unit[1:3])[1:]
            length = 2 * bits.find("1") + 1
            return length > 0 and (int(bits[:length], 2) - 1) % 5 == _I_SLICE
    return False


def headers_of(packet: bytes, extradata: bytes | None) -> bytes:
    """A progressive frame's packet with its slices cut off after their headers.

    A decoder makes of it a frame with the right size, tags and place in the order, but with wrong pixels.
    A packet is left whole if it has start codes, or lengths that do not add up: the decoder judges those.
    """
    width = _length_width(extradata)
    units = list(_units(packet, width)) if width else []
    if sum(width + len(unit) for unit in units) != len(packet):
        return packet
    heads = (unit[: _HEADER_BYTES.get(_kind(unit))] for unit in units)
    return b"".join(len(head).to_bytes(width) + head for head in heads)


def _length_width(extradata: bytes | None) -> int:
    """The bytes of the length before each NAL unit, as in MP4, or 0 if units follow start codes."""
    return (extradata[4] & 3) + 1 if extradata and len(extradata) > 4 and extradata[0] == 1 else 0


def _units(packet: bytes, width: int) -> Iterator[bytes]:
    """The NAL units, up to the first that is longer than the rest of the packet."""
    start = width
    while (stop := start + int.from_bytes(packet[start - width : start])) <= len(packet):
        yield packet[start:stop]
        start = stop + width


def _kind(unit: bytes) -> int:
    return unit[0] & 0x1F if unit else 0
