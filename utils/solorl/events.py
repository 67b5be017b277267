"""Reading metrics from a folder's TensorBoard files."""

import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

PATTERN = "*tfevents*"
HYPERPARAMETERS = "hyperparameters/text_summary"  # where CleanRL keeps its flags
SMALL_RECORD = 30  # bytes: enough for a restart event, but too few for one with a metric's tag
RETURN, EVALUATION = "charts/episodic_return", "eval/episodic_return"


@dataclass
class Events:
    points: dict[str, np.ndarray] = field(default_factory=dict)
    """For each tag, rows of step, seconds of training and value."""
    last_step: int = 0
    flags: dict[str, str] = field(default_factory=dict)
    is_damaged: bool = False
    began: float = 0.0
    ended: float = 0.0
    """The wall-clock times of the first and last events."""


def read_events(folder: Path, tags: Sequence[str]) -> Events:
    """Read the metrics `tags`. Points that a resume superseded are dropped, and time between files is not counted."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.util.tensor_util import make_ndarray

    events = Events({tag: np.zeros((0, 3)) for tag in tags})
    is_wanted = re.compile(b"|".join(re.escape(tag.encode()) for tag in (*tags, HYPERPARAMETERS))).search
    for path in sorted(filter(Path.is_file, folder.glob(PATTERN))):
        rows: dict[str, list[tuple[int, float, float]]] = {tag: [] for tag in tags}
        began, record = None, b""
        try:
            for record in _records(path.read_bytes()):
                if began is not None and len(record) > SMALL_RECORD and not is_wanted(record):
                    continue
                event = Event.FromString(record)
                began = began or event.wall_time
                for value in event.summary.value:
                    if (own := rows.get(tag := value.tag)) is not None:
                        number = make_ndarray(value.tensor).item() if value.HasField("tensor") else value.simple_value
                        own.append((event.step, event.wall_time, number))
                    elif tag == HYPERPARAMETERS:
                        table = value.tensor.string_val[0].decode(errors="replace")
                        events.flags = dict(re.findall(r"^\|(\w+)\|(.*)\|$", table, re.MULTILINE)[1:])
                if len(record) <= SMALL_RECORD and event.session_log.status == SessionLog.START:
                    events.points = {tag: old[old[:, 0] < event.step] for tag, old in events.points.items()}
            last = Event.FromString(record)
            events.last_step, events.began, events.ended = last.step, events.began or began or 0, last.wall_time
        except DecodeError:
            events.is_damaged = True
        elapsed = max((old[-1, 1] for old in events.points.values() if len(old)), default=0)
        for tag, own in rows.items():
            new = np.array(own, float).reshape(-1, 3) + np.array([0, elapsed - (began or 0), 0])
            events.points[tag] = np.concatenate([events.points[tag], new[np.isfinite(new[:, 2])]])
    return events


def tags_in(folder: Path) -> list[str]:
    """The tags of all scalar metrics."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return sorted(EventAccumulator(str(folder)).Reload().Tags()["scalars"])


def _records(data: bytes) -> Iterator[bytes]:
    """Split a file into records: length, checksum, payload, checksum. A partial record at the end is ignored.

    Checksums are skipped. TensorBoard's reader computes them in Python, which takes several times as long as the rest.
    """
    length_at, start, end = struct.Struct("<Q").unpack_from, 12, len(data) - 4
    while start <= end and (stop := start + length_at(data, start - 12)[0]) <= end:
        yield data[start:stop]
        start = stop + 16
