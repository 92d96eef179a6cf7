"""`ImageReader`: a folder of images with a sub-folder for each class."""

import dataclasses
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from .. import labels
from ..assembly import Chosen, Examples, NewRows, Part, Parts, Reader
from ..encoder_inputs import ImageInputs
from ..errors import DataError, counted, listing, suggestion
from ..files.folders import note_skipped
from ..labels import Labels
from ..lazy_rows import LazyRows, select
from ..split import Batch
from . import decoding, discovery
from .discovery import ImageFiles
from .preprocessing import ImagePreprocessing

NOT_IMAGES = (".csv", ".tsv", ".parquet", ".xlsx", ".json", ".npy")


class ImageReader(Reader):
    """`read` only lists the files, so that wrong labels are refused before any decoding."""

    noun = "image"
    preprocessing = ImagePreprocessing
    fitted: ImagePreprocessing
    _decoded: dict[str, decoding.Decoded]
    _unlabelled: ImageFiles
    _has_classes = True

    def check_request(self) -> None:
        path, options, earlier = self.request.path, self.options, self.earlier
        self.reject_target("is a folder")
        fact = f"{path} is a set of images in classes"
        options.reject_unused(fact, "image_size", *options.task_if_classes())
        if options.image_size is not None:
            ImagePreprocessing(options.image_size)  # raises for a size out of range
            if earlier and earlier.size != options.image_size:
                raise DataError(
                    f"--image-size is {options.image_size}, but the earlier run's images had "
                    f"{earlier.size} pixels a side. Leave it out."
                )

    def find_splits(self) -> dict[str, ImageFiles]:
        request = self.request
        files = discovery.find_images(request.path, self.notes)
        labelled, self._unlabelled = discovery.without_labels(files, request.pool or ())
        if labelled.names and request.pool is None:
            note_skipped(
                *self._unlabelled, "unlabelled; train-pretext learns from them", self.notes
            )
        elif self._unlabelled.names and not labelled.names and request.pool is not None:
            self._has_classes = request.test_path is not None  # a test needs them, so that raises
            files, self._unlabelled = self._unlabelled, labelled
            if not self._has_classes:
                return {"train": files}
        files = labelled if labelled.names else files
        return discovery.find_splits(files, request.test_path, self.notes)

    def read(self, source: ImageFiles, split: str | None) -> Examples:
        return Examples(source.folder, source.names, source.top_folders() if split else None)

    def read_unlabelled(self, train: Part) -> Iterator[Examples]:
        if self._unlabelled.names:
            yield self.read(self._unlabelled, None)
        for path in self.request.pool or ():
            if not (path.is_dir() and (files := discovery.find_images(path, self.notes)).names):
                raise DataError(f"--unlabelled {path} is no folder of images, as --data is.")
            yield self.read(files, None)

    def fit_labels(self, train: Examples) -> Labels:
        if not self._has_classes:
            return Labels.absent(len(train.raw))
        classes = labels.class_names("train", np.array(list(set(train.labels)), object))
        if len(classes) < 2:
            raise DataError(
                f"{train.source} has images of one class only, {classes[0]!r}. Give it a folder "
                "for each of two classes or more."
            )
        if len(classes) > labels.MAX_CLASSES:
            raise DataError(
                f"{train.source} has {len(classes):,} folders, and the limit is "
                f"{labels.MAX_CLASSES:,} classes. Check that each folder is one class."
            )
        return Labels.of_all(_class_positions(train.labels, classes), classes)

    def encode_labels(self, examples: Examples, split: str, train: Part) -> Labels:
        classes = train.labels.classes or ()
        target = _class_positions(examples.labels, classes)
        if unknown := sorted({examples.labels[row] for row in np.flatnonzero(target < 0)}):
            raise DataError(
                f"{examples.source} has the folders {listing(unknown)}, but the training images "
                f"have only {listing(classes, 20)}.{suggestion(unknown[0], classes)} Rename or "
                "remove them."
            )
        return Labels.of_all(target, classes)

    def find_copies(self, parts: Parts) -> None:
        """Decodes the images, since copies are told by their pixels. That settles `fitted` too."""
        self._decoded, encoder = {}, self.request.pretrained
        usual, resizing = cast(ImageInputs, encoder.inputs())[:2] if encoder else (None, None)
        form = self.options.image_size or usual, resizing
        for split, part in parts.items():  # train comes first, and decides the size and the levels
            files = ImageFiles(part.examples.source, part.examples.raw)
            self._decoded[split] = decoding.decode(files, self.fitted, *form, self.notes)
            self.fitted = self._decoded[split].fitted
        self.fitted = dataclasses.replace(self.fitted, classes=parts["train"].labels.classes)
        for split, keys in decoding.copy_keys(self._decoded).items():
            parts[split].keys = keys

    def encode(self, chosen: Chosen) -> dict[str, Batch]:
        decoded, white = self._decoded, self.fitted.white
        return {
            name: {"features": select(decoded[part.split].pixels, rows, np.float32, white)}
            for name, (part, rows) in chosen.items()
        }

    def describe(self, parts: Parts, chosen: Chosen) -> dict[str, Any]:
        train, fitted = parts["train"], self.fitted
        how = "as in the earlier run" if self.earlier else "--image-size sets this"
        read, source = f"Read {counted(len(train.labels.values), 'image')}", train.examples.source
        self.notes[:0] = [
            f"{read} in {len(classes):,} classes from {source}: {train.labels.list_counts()}."
            if (classes := fitted.classes)
            else f"{read} from {source}, with no labels, since no two sub-folders name classes.",
            f"Images are resized to {fitted.size}x{fitted.size} ({how}), in "
            f"{'colour' if fitted.channels == 3 else 'grey'}.",
        ]
        if fitted.resizing and fitted.resizing.kept:
            self.notes.insert(
                2,
                f"As the encoder expects, that is the central square of {fitted.resizing.kept:.0%} "
                "of the shorter side.",
            )
        if fitted.levels:
            black, white = fitted.levels
            self.notes.append(
                f"In files of more than 8 bits, {black:g} is black and {white:g} is white."
            )
        return super().describe(parts, chosen)

    def read_new(self) -> list[NewRows]:
        """One image file, or every image at any depth below a folder, in sorted order.

        A bad header is refused here, and damage further in when `features` is indexed.
        """
        path, notes = self.request.path, self.notes
        files = ImageFiles(path.parent, [path.name])
        if path.is_dir():
            files = discovery.find_images(path, notes)
        if not files.names or path.suffix.lower() in NOT_IMAGES:
            raise DataError(
                f"The run was trained on images, but {path} has none. Name an image, or a folder "
                "of PNG, JPEG, WebP, TIFF, BMP or GIF files."
            )
        notes.append(f"Read {counted(len(files.names), 'image')} from {path}.")
        headers = decoding.read_headers(files, notes)
        if self.fitted.channels == 1 and not headers["grey"].all():
            notes.append("The run was trained on grey images, so those in colour are made grey.")
        inputs: dict[str, Any] = {"features": ImageRows(files, self.fitted)}
        known = _labels_in_folders(files.names, self.fitted.classes or (), notes)
        return [NewRows(inputs, {"file": np.array(files.names, object)}, known)]


class ImageRows(LazyRows):
    """Float32 `[rows, size, size, channels]`, decoded from the files whenever it is indexed."""

    def __init__(self, files: ImageFiles, fitted: ImagePreprocessing) -> None:
        super().__init__((len(files.names), *fitted.shape), np.float32)
        (self._folder, self._names), self._fitted = files, fitted

    def _read(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.empty((0, *self.shape[1:]), self.dtype)
        return self._fitted.transform([self._folder / self._names[row] for row in rows])


def _class_positions(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Int32 `[rows]`, and -1 for no class. Case counts only where it tells classes apart."""

    def key(label: str) -> str:  # macOS stores accents apart from their letters
        return unicodedata.normalize("NFC", label).strip().casefold()

    exact = {label: index for index, label in enumerate(classes)}
    loose = {key(label): index for label, index in exact.items()}
    found = {label: exact.get(label, loose.get(key(label), -1)) for label in set(names)}
    return np.array([found[label] for label in names], np.int32)


def _labels_in_folders(
    names: list[str], classes: Sequence[str], notes: list[str]
) -> np.ndarray | None:
    """Object `[rows]`, from the outermost level of folders at which every image has a class."""
    depth, hint = min(name.count("/") for name in names), None
    for level in range(depth if classes else 0):
        folders = [name.split("/")[level] for name in names]
        positions = _class_positions(folders, classes)
        if positions.min() >= 0:
            return np.array(classes, object)[positions]
        if positions.max() >= 0:
            unknown = sorted({folders[row] for row in np.flatnonzero(positions < 0)})
            hint = f"the run has no class {listing(unknown)}"
    if not depth and _class_positions([n.partition("/")[0] for n in names], classes).max() >= 0:
        hint = "some images are in no class's folder"
    if hint:
        notes.append(f"The folders are not taken as labels, since {hint}.")
    return None
