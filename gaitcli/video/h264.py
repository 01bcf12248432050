"""Detection of a lost H.264 reference frame, which FFmpeg conceals without reporting it.

The syntax elements are those of ITU-T H.264, sections 7.3.2.1.1 and 7.3.3.
"""

from collections.abc import Iterator

_SLICE_TYPES, _SPS_TYPE = (1, 5), 7
_HIGH_PROFILES = {44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244}
_MAX_HEADER_BYTES = 1024


class _BitReader:
    """Reads the payload of a NAL unit. Reading beyond its end raises ValueError."""

    def __init__(self, unit: bytes) -> None:
        payload = unit[1:_MAX_HEADER_BYTES].replace(b"\0\0\3", b"\0\0")
        self._bits, self._position = f"{int.from_bytes(payload):0{8 * len(payload)}b}", 0

    def read_bits(self, count: int) -> int:
        self._position += count
        return int(self._bits[self._position - count : self._position], 2)

    def read_golomb(self) -> int:
        zero_count = self._bits.index("1", self._position) - self._position
        return self.read_bits(2 * zero_count + 1) - 1


def has_frame_number_gap(extradata: bytes, previous_packet: bytes, packet: bytes) -> bool:
    """Return whether a reference frame is missing between `previous_packet` and the non-key `packet`.

    `extradata` is the stream's codec configuration. The result is False if a header is unreadable.
    """
    is_avcc = extradata[:1] == b"\1"
    length_size = (extradata[4] & 3) + 1 if is_avcc and len(extradata) > 4 else 0
    try:
        sps = extradata[8:] if is_avcc else _find_unit(extradata, 0, (_SPS_TYPE,))
        bit_count, allows_gaps = _parse_sps(sps)
        previous, current = (
            _find_unit(data, length_size, _SLICE_TYPES) for data in (previous_packet, packet)
        )
        step = (
            _read_frame_number(current, bit_count) - _read_frame_number(previous, bit_count)
        ) % 2**bit_count
    except ValueError:
        return False
    is_previous_reference = previous[0] >> 5 != 0
    return not allows_gaps and step > is_previous_reference


def _iter_units(data: bytes, length_size: int) -> Iterator[bytes]:
    """Yield the NAL units, which have length prefixes of `length_size` bytes, or start codes if that is 0."""
    if not length_size:
        yield from data.split(b"\0\0\1")[1:]
        return
    end = 0
    while (start := end + length_size) < len(data):
        end = start + int.from_bytes(data[end:start])
        yield data[start:end]


def _find_unit(data: bytes, length_size: int, unit_types: tuple[int, ...]) -> bytes:
    for unit in _iter_units(data, length_size):
        if unit and unit[0] & 31 in unit_types:
            return unit
    raise ValueError(f"no NAL unit of type {unit_types}")


def _parse_sps(unit: bytes) -> tuple[int, bool]:
    """Return the bit count of `frame_num`, and `gaps_in_frame_num_value_allowed_flag`."""
    reader = _BitReader(unit)
    profile = reader.read_bits(24) >> 16
    reader.read_golomb()  # seq_parameter_set_id
    if profile in _HIGH_PROFILES:
        is_chroma_444 = reader.read_golomb() == 3
        if is_chroma_444 and reader.read_bits(1):
            raise ValueError("separate colour planes are not supported")
        reader.read_golomb(), reader.read_golomb(), reader.read_bits(1)  # bit depths, transform bypass
        for index in range((12 if is_chroma_444 else 8) * reader.read_bits(1)):
            if reader.read_bits(1):
                _skip_scaling_list(reader, 16 if index < 6 else 64)
    bit_count, order_count_type = reader.read_golomb() + 4, reader.read_golomb()
    if bit_count > 16:
        raise ValueError(f"frame_num has at most 16 bits, got {bit_count}")
    if order_count_type == 0:
        reader.read_golomb()
    elif order_count_type == 1:
        reader.read_bits(1), reader.read_golomb(), reader.read_golomb()
        for _ in range(reader.read_golomb()):
            reader.read_golomb()
    reader.read_golomb()  # max_num_ref_frames
    return bit_count, bool(reader.read_bits(1))


def _skip_scaling_list(reader: _BitReader, size: int) -> None:
    scale = 8
    for _ in range(size):
        code = reader.read_golomb()
        if not (scale := (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256):
            return


def _read_frame_number(unit: bytes, bit_count: int) -> int:
    reader = _BitReader(unit)
    for _ in ("first_mb_in_slice", "slice_type", "pic_parameter_set_id"):
        reader.read_golomb()
    return reader.read_bits(bit_count)
