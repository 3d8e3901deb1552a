"""Whether two images are one picture: a burst, a re-crop, a recompression or a turned copy.

A cheap sketch of each image proposes pairs, and their pixels decide. The sketch is the strength of
each frequency, which a shift leaves alone. It is taken at several zooms, so a crop matches one.
A turn or a mirror only reorders it.
"""

import functools
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageStat

SIDE = 96
"""Of the grey thumbnails that all of this works on."""
ZOOM_STEP = 0.98
"""A zoom of n keeps this share of each side, n times over."""
SKETCH_ZOOMS = (0, 3, 6, 9, 12)
TURNS = (np.asarray, np.flipud, np.transpose, np.rot90)
"""With a half turn after each, which leaves a sketch as it is, these are all turns and mirrors."""

_SKETCHED, _ALIGNED = 12, 24  # The highest frequency, in waves per image.
_CELLS = 8
_MOST_SHIFT = SIDE // 4
_SHIFTED = np.exp(
    2j
    * np.pi
    / SIDE
    * np.outer(np.arange(-_MOST_SHIFT, _MOST_SHIFT + 1), np.arange(-_ALIGNED, _ALIGNED + 1))
).astype(np.complex64)
_FINE, _COARSE, _TILE, _MARGIN = 1.0, 1.5, 8, 2  # In pixels of a thumbnail.
# These were set on the training images of two data sets. measure_checks.py tries them.
_LEAST_PEAK = 0.18
_NOISE, _FAINT = 0.2, 0.01  # Variances of a tile's detail, in grey levels squared.
_MOST_TILES, _EVERY_TILE, _BEYOND_DOUBT = 0.35, 0.6, 0.85  # Correlations.
_SHADING, _RESAVED, _CONTRAST = 2, 8, 16  # In grey levels.
_SPARSE = 0.01  # The middle tile's detail, as a share of the mean.
_PLAIN = 0.8  # Recompression erases detail whose standard deviation is below this.


def thumbnail(image: Image.Image) -> np.ndarray:
    grey = image.convert("L")
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BICUBIC, reducing_gap=3))


@functools.cache
def _waves(zoom: int, highest: int) -> np.ndarray:
    """[frequencies, SIDE]: Fourier's waves over the zoom's share of a side, faded at its ends."""
    place = ((np.arange(SIDE) + 0.5) / SIDE - 0.5) / ZOOM_STEP**zoom
    fade = np.cos(np.pi * place.clip(-0.5, 0.5)) ** 2
    frequencies = np.arange(-highest, highest + 1)[:, None]
    return (fade * np.exp(-2j * np.pi * frequencies * place)).astype(np.complex64)


def _spectrum(pixels: np.ndarray, zoom: int, highest: int) -> np.ndarray:
    waves = _waves(zoom, highest)
    return waves @ ((pixels - pixels.mean(dtype=np.float32)) @ waves[highest:].T)


@functools.cache
def _radius(highest: int) -> np.ndarray:
    """Of each frequency; 0 for those that repeat another, or that only tell the lighting."""
    rows, columns = np.ogrid[-highest : highest + 1, : highest + 1]
    radius = np.hypot(rows, columns)
    return radius * ((radius > 1.5) & (radius <= highest) & ((columns > 0) | (rows > 0)))


SKETCH = [
    ("spectra", "<f2", (len(SKETCH_ZOOMS), np.count_nonzero(_radius(_SKETCHED)))),
    ("layout", "u1", (_CELLS**2,)),  # The brightness of each cell of a grid.
    ("plain", "?"),
    ("colour", "<f2", (3,)),  # These two only if it is plain: its mean, and
    ("shading", "<f2", (_CELLS**2 // 4,)),  # how far each cell of a coarser grid is from that.
]


def sketch(image: Image.Image) -> tuple[object, ...]:
    """The fields of `SKETCH`."""
    pixels, radius = thumbnail(image), _radius(_SKETCHED)
    spectra = np.stack([_spectrum(pixels, zoom, _SKETCHED) for zoom in SKETCH_ZOOMS])
    strength = np.sqrt(np.abs(spectra) * radius)[:, radius > 0]
    strength /= strength.mean(axis=1, keepdims=True) + 1e-6
    layout = _cell_means(pixels, _CELLS)
    if _detail(pixels, _COARSE).std() > _PLAIN:
        return strength, layout, False, 0, 0
    shading = _cell_means(pixels, _CELLS // 2) - pixels.mean()
    return strength, layout, True, ImageStat.Stat(image).mean, shading


def turned_order(turn: int) -> np.ndarray:
    """Reorders a sketch's frequencies as one of `TURNS` does."""
    used = _radius(_SKETCHED) > 0
    places = np.zeros((2 * _SKETCHED + 1,) * 2, int)
    places[:, _SKETCHED:][used] = np.arange(used.sum())
    return TURNS[turn](places + places[::-1, ::-1])[:, _SKETCHED:][used]


def upside_down(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the first thumbnail is laid out more like the second after a half turn."""
    ours, theirs = _cell_means(first, _CELLS), _cell_means(second, _CELLS)
    return bool((ours[::-1] - ours) @ theirs > 0)


def _cell_means(pixels: np.ndarray, cells: int) -> np.ndarray:
    return pixels.reshape(cells, SIDE // cells, cells, -1).mean(axis=(1, 3)).ravel()


def same_picture(first: np.ndarray, second: np.ndarray, zooms: Iterable[int], strict: bool) -> bool:
    """Of two thumbnails. The search starts from `zooms` of the first; negative is of the second.

    Most tiles must agree. Images of one kind of part do too, so `strict` asks it of every tile.
    """
    if np.abs(np.subtract(first, second, dtype=np.int16)).max() <= 1 and np.ptp(first) > _CONTRAST:
        return True  # A lossless copy needs no aligning.
    peak, zoom, shift = _align(first, second, zooms)
    if peak < _LEAST_PEAK:
        return False
    if zoom < 0:
        first, second, zoom, shift = second, first, -zoom, -shift
    middle = (SIDE - 1) / 2
    places = (np.arange(SIDE) + shift[:, None] - middle) * ZOOM_STEP**zoom + middle
    (rows, across), (columns, down) = map(_sampler, places)
    radius = _FINE if strict else _COARSE
    ours = _tiles(across @ _detail(first, radius) @ down.T)
    theirs = _tiles(_detail(second, radius)[np.ix_(rows, columns)])
    ours *= (second.mean() + 1) / (first.mean() + 1)  # To the same exposure.
    shared, energy = (ours * theirs).mean(axis=1), (ours**2 + theirs**2).mean(axis=1)

    def agreement(noise: float) -> np.ndarray:
        """Each tile's correlation; near 1 also if neither image has more there than `noise`."""
        return 2 * (shared + noise) / (energy + 2 * noise)

    # A shape on a plain ground has few tiles to judge by.
    if strict or np.median(energy) < _SPARSE * energy.mean():
        # No mark on just one of them, and the same faint grain.
        worst, faint = agreement(_NOISE).min(), np.quantile(agreement(_FAINT), 0.1, method="lower")
        if worst <= _EVERY_TILE or faint <= _MOST_TILES:
            return False
        aligned = across @ first @ down.T, second[np.ix_(rows, columns)]
        return bool(worst > _BEYOND_DOUBT) or _same_shading(*aligned)
    lively = energy > min(_FAINT, np.median(energy))  # Plain tiles say nothing either way.
    return bool(lively.any() and np.median(agreement(1e-9)[lively]) > _MOST_TILES)


def unmarked(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two thumbnails differ nowhere by more than saving a small JPEG again does."""
    blur = _blur(2 * _COARSE)
    return bool(np.abs(blur @ (first - second.astype(np.float32)) @ blur.T).max() < _RESAVED)


def _same_shading(first: np.ndarray, second: np.ndarray) -> bool:
    """Apart from the exposure. Parts cut from one block share their grain, but not this."""
    ours, theirs = (_blocks(pixels).mean(axis=(1, 3)).ravel() for pixels in (first, second))
    curve = np.vander(ours / 255, 3)
    return bool((theirs - curve @ np.linalg.lstsq(curve, theirs)[0]).std() < _SHADING)


def _align(
    first: np.ndarray, second: np.ndarray, zooms: Iterable[int]
) -> tuple[float, float, np.ndarray]:
    """By phase correlation: its peak, from 0 to 1, and the zoom and the shift that give it."""
    used = _radius(_ALIGNED) > 0

    @functools.cache
    def phases(is_first: bool, zoom: int) -> np.ndarray:
        spectrum = _spectrum(first if is_first else second, zoom, _ALIGNED)
        return spectrum * (used / (np.abs(spectrum) + np.float32(1e-3)))

    @functools.cache
    def surface(zoom: int) -> np.ndarray:
        cross = phases(True, max(zoom, 0)) * phases(False, max(-zoom, 0)).conj()
        return (_SHIFTED @ cross @ _SHIFTED[:, _ALIGNED:].T).real / used.sum()

    def height(zoom: int) -> float:
        return float(surface(zoom).max())

    zoom = max(zooms, key=height)
    while (higher := max(zoom, zoom - 1, zoom + 1, key=height)) != zoom and abs(higher) < SIDE // 4:
        zoom = higher
    heights = np.pad(surface(zoom), 1, constant_values=-1)
    y, x = np.unravel_index(heights.argmax(), heights.shape)
    between = _vertex(*heights[y - 1 : y + 2, x]), _vertex(*heights[y, x - 1 : x + 2])
    shift = np.array([y, x]) + between - 1 - _MOST_SHIFT
    return height(zoom), zoom + _vertex(*map(height, (zoom - 1, zoom, zoom + 1))), shift


def _vertex(before: float, peak: float, after: float) -> float:
    """How far from a sampled peak the true one lies, in steps."""
    return min(max((after - before) / (4 * peak - 2 * before - 2 * after + 1e-9), -0.5), 0.5)


def _sampler(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places that are inside a thumbnail, and the matrix that interpolates it there."""
    inside = np.flatnonzero((places >= _MARGIN) & (places <= SIDE - 1 - _MARGIN))
    inside = inside[(inside >= _MARGIN) & (inside < SIDE - _MARGIN)]
    distance = np.abs(places[inside, None] - np.arange(SIDE), dtype=np.float32)
    return inside, np.maximum(1 - distance, 0)


@functools.cache
def _blur(radius: float) -> np.ndarray:
    weights = np.exp(-0.5 * (np.subtract.outer(*[np.arange(SIDE)] * 2) / radius) ** 2)
    weights = weights.round(6)  # Tiny numbers are slow to multiply.
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _detail(pixels: np.ndarray, radius: float) -> np.ndarray:
    """Without the lighting, and without the finest grain, which recompression changes."""
    fine, coarse = _blur(radius), _blur(2 * radius)
    pixels = pixels.astype(np.float32)
    return fine @ pixels @ fine.T - coarse @ pixels @ coarse.T


def _blocks(pixels: np.ndarray) -> np.ndarray:
    down, across = (side // _TILE for side in pixels.shape)
    return pixels[: down * _TILE, : across * _TILE].reshape(down, _TILE, across, _TILE)


def _tiles(pixels: np.ndarray) -> np.ndarray:
    """[tiles, pixels], without level and upright lines, which unrelated images often share."""
    tiles = _blocks(pixels)
    for axis in (1, 3):
        tiles = tiles - tiles.mean(axis=axis, keepdims=True)
    return tiles.swapaxes(1, 2).reshape(-1, _TILE**2)
