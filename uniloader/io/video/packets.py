"""Two ways to a decoder and to any run of a video's packets."""

import itertools
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from uniloader.io.storage.errors import bad_file
from uniloader.io.video.files import VideoFile, ffmpeg_errors, open_stream, packets_of
from uniloader.io.video.index import VideoIndex

PacketRun = Callable[[int, int], Iterator[Any]]
"""Gives the packets from one number to another, inclusive."""

_BYTES_PER_READ = 1 << 22


@contextmanager
def open_packets(video: VideoFile, index: VideoIndex, threads: int) -> Iterator[tuple[Any, PacketRun]]:
    """Opening a container parses its tables and decodes a few frames, so it is avoided where possible."""
    import av

    settings = index.header.bare_decoder
    if settings is None:
        with open_stream(video, threads) as stream:
            yield stream.codec_context, partial(_demuxed, video, index, stream)
        return
    with video.open() as file, ffmpeg_errors(video):
        decoder: Any = av.CodecContext.create(index.header.codec, "r")
        for name, value in settings.items():
            setattr(decoder, name, bytes.fromhex(value) if name == "extradata" else value)
        decoder.thread_count, decoder.thread_type = threads, "AUTO"
        yield decoder, partial(_read_in_place, video, index, file)


def _read_in_place(
    video: VideoFile, index: VideoIndex, file: BinaryIO, first: int, last: int
) -> Iterator[Any]:
    import av

    rows = index.packets[first : last + 1]
    run_end = int((rows["offset"] + rows["size"]).max())
    block, block_start = memoryview(b""), 0
    for offset, _, size, checksum in rows.tolist():
        if not block_start <= offset <= block_start + len(block) - size:
            file.seek(block_start := offset)
            block = memoryview(file.read(max(size, min(run_end - offset, _BYTES_PER_READ))))
        content = block[offset - block_start :][:size]
        if zlib.crc32(content) != checksum:
            raise bad_file(video.name, "its bytes differ from those that were indexed. Fetch it again.")
        packet: Any = av.Packet(size)  # allocated by FFmpeg, with the padding that decoders read into
        packet.update(content)
        yield packet


def _demuxed(video: VideoFile, index: VideoIndex, stream: Any, first: int, last: int) -> Iterator[Any]:
    """Containers seek approximately, so aim earlier and earlier until the wanted packet comes by."""
    import av

    for aim in (first, max(0, first - 16), max(0, first - 512)):
        try:
            stream.container.seek(int(index.packets["seek_time"][aim]), stream=stream)
        except av.FFmpegError:  # it has no timestamps to seek by
            break
        packets = packets_of(stream)
        for packet in packets:
            number = _number_of(packet, index)
            if number == first:
                yield packet
                yield from itertools.islice(packets, last - first)
                return
            if number is not None and number > first:
                break
    with open_stream(video) as from_the_start:
        yield from itertools.islice(packets_of(from_the_start), first, last + 1)


def _number_of(packet: Any, index: VideoIndex) -> int | None:
    """None for a packet that the scan did not see, such as the tail of a frame that a seek landed in."""
    rows, checksum = index.packets, zlib.crc32(packet)
    same = np.flatnonzero(rows["checksum"] == checksum)
    same = same[(rows["size"][same] == packet.size) & (rows["offset"][same] == (packet.pos or 0))]
    return int(same[0]) if len(same) == 1 else None
