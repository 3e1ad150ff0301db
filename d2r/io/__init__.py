"""Read and write detections and ground truth. Each format has its own module, which loads on first use."""

from d2r.io.options import ReadOptions
from d2r.io.reading import read_detections, read_ids, read_images, read_proposals, read_truth
from d2r.io.stream import stream_detections
from d2r.io.writing import write_batches, write_detections, write_truth

__all__ = [
    "ReadOptions",
    "read_detections",
    "read_ids",
    "read_images",
    "read_proposals",
    "read_truth",
    "stream_detections",
    "write_batches",
    "write_detections",
    "write_truth",
]
