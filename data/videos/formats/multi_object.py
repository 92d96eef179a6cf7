"""DeepMind's multi-object stills: Tetrominoes, CLEVR, Objects Room and Multi-dSprites."""

import numpy as np

from ...errors import DataError
from ...files.reading import decoding
from ...files.tfrecords import Example
from ..clip import Clip, Notes

# A record states neither its shape nor its data set, so both are told from the image's size.
SHAPES = {
    int(np.prod(shape)): shape for shape in ((35, 35, 3), (240, 320, 3), (64, 64, 3), (64, 64, 1))
}
CLEVR_CROP = np.s_[29:221, 64:256]
CLEVR_SIZE = 128


def multi_object_clip(example: Example, max_objects: int | None, notes: Notes) -> Clip | None:
    """A scene as a clip of one frame, or None if it has more than `max_objects` objects."""
    with decoding(example.name, "a multi-object scene"):
        image, masks = example.octets("image"), example.octets("mask")
        visible = example.floats("visibility") if "visibility" in example else None
    shape = SHAPES.get(image.size)
    if shape is None or not masks.size or masks.size % (shape[0] * shape[1]):
        raise DataError(
            f"{example.name} has an image of {image.size:,} bytes and masks of {masks.size:,}, "
            "unlike Tetrominoes, CLEVR, Objects Room and Multi-dSprites. Convert it to .npz."
        )
    height, width, channels = shape
    name = {35: "Tetrominoes", 240: "CLEVR"}.get(height)
    name = name or ("Objects Room" if visible is None else "Multi-dSprites")
    image = image.reshape(shape).repeat(3 // channels, -1)
    if name == "Multi-dSprites":
        masks = np.moveaxis(masks.reshape(height, width, -1), -1, 0)
    else:
        masks = masks.reshape(-1, height, width)
    remark = ""
    if name == "CLEVR":
        image, masks = image[CLEVR_CROP], masks[:, *CLEVR_CROP]
        remark = ", cropped to the central 192x192 pixels"
    elif name == "Objects Room":
        remark = "; label 0 is the sky, and the floor and walls count as objects 1 to 3"
    notes.setdefault(name, f"Read the records as {name}{remark}.")

    labels = masks.argmax(0)
    objects = labels.max() if visible is None else np.count_nonzero(visible[1:])
    if max_objects is not None and objects > max_objects:
        notes.setdefault("crowded", f"Left out the scenes with more than {max_objects} objects.")
        return None
    frame = {"features": image, "segmentations": labels}
    return Clip(example.name, [frame], usual_size=CLEVR_SIZE if name == "CLEVR" else None)
