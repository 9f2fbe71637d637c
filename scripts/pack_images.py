"""Packs a directory with one subdirectory of images per class into inputs.npy and labels.npy."""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps


def list_visible_paths(directory: Path, pattern: str) -> list[Path]:
    """Returns the paths that match `pattern`, except for hidden files and __MACOSX."""
    return sorted(
        path
        for path in directory.glob(pattern)
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(directory).parts)
    )


def load_pixels(file: Path, size: int, grey: bool) -> NDArray[np.uint8]:
    """Returns a CHW image: EXIF-rotated, composited on white, center-cropped and resized."""
    with Image.open(file) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode == "F" or (image.mode == "I" and np.any(np.asarray(image) >> 16)):
        raise OSError("32-bit pixels have no known range; save it with 8 or 16 bits per channel")
    if image.mode.startswith("I"):  # convert() would clip 16-bit values, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = ImageOps.fit(image.convert("L" if grey else "RGB"), (size, size))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument(
        "directory", type=Path, help="output directory for the two arrays and classes.txt"
    )
    parser.add_argument("--size", type=int, default=64, help="output width and height in pixels")
    parser.add_argument("--grey", action="store_true", help="write one channel instead of three")
    parser.add_argument(
        "--classes", type=Path, help="an existing classes.txt whose label indices to reuse"
    )
    arguments = parser.parse_args()

    directories = [path for path in list_visible_paths(arguments.images, "*") if path.is_dir()]
    classes = [directory.name for directory in directories]
    if arguments.classes:
        classes = arguments.classes.read_text("utf-8-sig").splitlines()
    if unknown := [directory.name for directory in directories if directory.name not in classes]:
        parser.error(f"{arguments.classes} lacks {', '.join(unknown)}")
    found = [
        (file, directory.name)
        for directory in directories
        for file in list_visible_paths(directory, "**/*.*")
    ]
    readable_suffixes = {
        suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN
    }
    samples = [pair for pair in found if pair[0].suffix.lower() in readable_suffixes]
    skipped_suffixes = ", ".join(
        sorted({file.suffix.lower() for file, _ in found} - readable_suffixes)
    )
    if unreadable_classes := {name for _, name in found} - {name for _, name in samples}:
        parser.error(
            f"{', '.join(sorted(unreadable_classes))}: no readable image; "
            f"unsupported extensions: {skipped_suffixes}"
        )
    if not samples:
        parser.error(f"no subdirectory of {arguments.images} contains an image")

    arguments.directory.mkdir(parents=True, exist_ok=True)
    temporary_file = arguments.directory / "inputs.partial"
    shape = (len(samples), 1 if arguments.grey else 3, arguments.size, arguments.size)
    inputs = np.lib.format.open_memmap(temporary_file, "w+", np.uint8, shape)
    for index, (file, _) in enumerate(samples):
        try:
            inputs[index] = load_pixels(file, arguments.size, arguments.grey)
        except (OSError, Image.DecompressionBombError) as error:
            temporary_file.unlink()
            parser.error(f"cannot read {file}: {error}")
    inputs.flush()
    temporary_file.rename(arguments.directory / "inputs.npy")
    np.save(arguments.directory / "labels.npy", [classes.index(name) for _, name in samples])
    (arguments.directory / "classes.txt").write_text("\n".join(classes) + "\n", "utf-8")
    print(f"Packed {len(samples):,} images of {len(classes)} classes.")
    if skipped_suffixes:
        print(
            f"Skipped {len(found) - len(samples):,} files with other extensions: {skipped_suffixes}"
        )


if __name__ == "__main__":
    main()
