"""Several camera processes share one detector, and write their frames straight into its input."""

import multiprocessing
import tempfile
import time
from pathlib import Path

import burst
import numpy as np
from numpy.typing import NDArray

CAMERAS, FRAMES, FRAMES_PER_SECOND = 4, 15, 30
SIDE = 320


def detector(frame: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Stands in for a network: the box around the bright pixels, as top, left, bottom, right."""
    bright = frame[:, :, 1] > 200
    rows, columns = np.flatnonzero(bright.any(axis=1)), np.flatnonzero(bright.any(axis=0))
    boxes = [[rows[0], columns[0], rows[-1] + 1, columns[-1] + 1]] if rows.size else []
    return np.array(boxes, np.int64).reshape(-1, 4)


def serve(socket: Path) -> None:
    # For a model file: burst serve detector=model.tflite --socket PATH
    burst.serve(
        detector,
        socket=socket,
        inputs={"frame": (np.uint8, [SIDE, SIDE, 3])},
        outputs={"boxes": (np.int64, [None, 4])},
    )


def camera(socket: Path, number: int) -> int:
    """Films a moving square, and counts the frames in which it was found in the right place."""
    binding = burst.InferenceSession("detector", socket=socket, connect_timeout=30).io_binding()
    frame, found = binding.input("frame"), 0
    for tick in range(FRAMES):
        top, left = 50 * number, 10 * tick
        frame[...] = 30
        frame[top : top + 20, left : left + 20] = 255
        binding.run(timeout=5)
        found += binding.copy_output("boxes").tolist() == [[top, left, top + 20, left + 20]]
        time.sleep(1 / FRAMES_PER_SECOND)
    return found


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "detector.sock")
        server = multiprocessing.Process(target=serve, args=(socket,), daemon=True)
        server.start()
        with multiprocessing.Pool(CAMERAS) as pool:
            counts = pool.starmap(camera, [(socket, number) for number in range(CAMERAS)])
        server.terminate()
        server.join()
    for number, found in enumerate(counts):
        print(f"camera {number}: found the square in {found} of {FRAMES} frames")


if __name__ == "__main__":
    main()
