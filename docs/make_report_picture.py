"""Draw docs/report.png from generated spectra. Needs Chromium on PATH, pandas and Pillow.

python docs/make_report_picture.py
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

WIDTH, HEIGHT = 1174, 3260


def generate_spectra(n=240):
    """Mixtures of five substances on a sloping baseline. Three rows hold a sixth."""
    rng = np.random.default_rng(3)
    nm = np.arange(1100, 2500, 4)

    def add_bands(*centres):
        return sum(np.exp(-(((nm - c) / rng.uniform(25, 70)) ** 2)) for c in centres)

    centres = [(1510, 2055, 2180), (1450, 1940), (1210, 1725, 2310), (1580, 2100), (1780, 2270)]
    amounts = rng.normal(12, [1.5, 1.6, 1.8, 2.0, 1.6], (n, 5))
    X = amounts @ np.array([add_bands(*own) for own in centres]) / 40
    X += rng.normal(0, 0.03, (n, 1)) * nm / 2500 + rng.normal(0, 0.003, X.shape)
    X[[17, 88, 141]] += np.outer([0.05, 0.08, 0.065], add_bands(1350))
    protein = pd.Series(amounts[:, 0] + rng.normal(0, 0.2, n), name="protein")
    return pd.DataFrame(X, columns=[f"nm{value}" for value in nm]), protein


def take_screenshot(page, picture, height=HEIGHT):
    """Save the top of an HTML file as Chromium shows it."""
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        sys.exit("neither chromium nor google-chrome is on PATH")
    with tempfile.TemporaryDirectory() as profile:
        flags = (
            "--headless --disable-gpu --disable-quic --no-first-run --disable-sync "
            "--disable-background-networking --disable-component-update --hide-scrollbars "
            f"--disable-lcd-text --window-size={WIDTH},{height}"
        ).split()
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            flags.append("--no-sandbox")  # Chromium does not start as root without it
        flags += [f"--user-data-dir={profile}", f"--screenshot={picture}"]
        subprocess.run(
            [browser, *flags, page.as_uri()], check=True, capture_output=True, timeout=60
        )


def write_report(directory, training_count=180):
    """Fit the first rows, test on the others, and return the page's path."""
    X, y = generate_spectra()
    table = X.join(y).rename(index="S{}".format).rename_axis("sample")
    table[:training_count].to_csv(directory / "generated-spectra.csv")
    table[training_count:].to_csv(directory / "test.csv")
    arguments = (
        "fit generated-spectra.csv -y protein -k 15 --cv 10 --preprocess savgol:15:2:1 "
        "--test test.csv --permutations 200 --jackknife --cpu --report report.html"
    )
    subprocess.run(
        [sys.executable, "-m", "gpu_ppls", *arguments.split()], check=True, cwd=directory
    )
    return directory / "report.html"


def main():
    picture = Path(__file__).resolve().with_name("report.png")
    with tempfile.TemporaryDirectory() as directory:
        take_screenshot(write_report(Path(directory)), picture)
    Image.open(picture).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
        picture, optimize=True
    )


if __name__ == "__main__":
    main()
