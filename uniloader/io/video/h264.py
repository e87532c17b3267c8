"""Telling H.264's true keyframes from those that only begin a gradual refresh, which FFmpeg flags alike."""

from collections.abc import Iterator

_SLICE, _IDR_SLICE = 1, 5
_I_SLICE = 2


def is_intra(packet: bytes, extradata: bytes | None) -> bool:
    """Whether the packet's first slice needs no earlier frame."""
    for unit in _units(packet, extradata or b""):
        kind = unit[0] & 0x1F if unit else 0
        if kind == _IDR_SLICE:
            return True
        if kind == _SLICE:
            # Two Exp-Golomb numbers: the first macroblock, which is 0 and so one bit, and the slice's type.
            bits = "".join(f"{byte:08b}" for byte in unit[1:3])[1:]
            length = 2 * bits.find("1") + 1
            return length > 0 and (int(bits[:length], 2) - 1) % 5 == _I_SLICE
    return False


def _units(packet: bytes, extradata: bytes) -> Iterator[bytes]:
    """The beginnings of the NAL units, which follow start codes or, as in MP4, their lengths."""
    if len(extradata) < 5 or extradata[0] != 1:
        yield from packet.split(b"\0\0\1")[1:]
        return
    position, width = 0, (extradata[4] & 3) + 1
    while position + width < len(packet):
        yield packet[position + width : position + width + 3]
        position += width + int.from_bytes(packet[position : position + width])
