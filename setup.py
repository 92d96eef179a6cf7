"""Package metadata, and the map from the top-level folders into the trainalgo namespace."""

from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
FOLDERS = ("algos", "data", "models", "scripts")
PACKAGES = find_packages(ROOT, include=[*FOLDERS, *(f"{folder}.*" for folder in FOLDERS)])

setup(
    name="trainalgo",
    version="0.1.0",
    description="An object-oriented training framework on JAX, Flax and Optax",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[f"trainalgo.{package}" for package in PACKAGES],
    package_dir={f"trainalgo.{package}": package.replace(".", "/") for package in PACKAGES},
    package_data={
        **{f"trainalgo.{folder}": ["py.typed"] for folder in FOLDERS},
        "trainalgo.algos": ["py.typed", "__init__.pyi"],
        "trainalgo.scripts": ["py.typed", "configs/*.json"],
    },
    install_requires=[
        "beautifulsoup4>=4.13",
        "filelock>=3.13",
        "flax>=0.12.8",
        "fsspec>=2026.9",
        "google-crc32c>=1.6",
        "jax>=0.10,<0.12",  # flax.nnx 0.12.12 cannot be imported on JAX 0.12
        "joblib>=1.3",
        "lazy-loader>=0.4",
        "numpy>=2.0",
        "optax>=0.2.9",
        "orbax-checkpoint>=0.12",
        "pandas>=3.0",
        "pillow>=11.0",
        "protobuf>=4.25",
        "pyarrow>=16.0",
        "scikit-learn>=1.6",
        "scipy>=1.14",
        "tensorboardX>=2.6.5",
        "threadpoolctl>=3.2",
        "tqdm>=4.66",
        "tyro>=1.0",
        "xxhash>=3.4",
    ],
    extras_require={
        "docs": ["mkdocs>=1.6.1,<2", "mkdocs-material>=9.8", "mkdocstrings-python>=2.0"],
        "excel": ["openpyxl>=3.1", "python-calamine>=0.4"],
        "export": ["flatbuffers"],
        "mlflow": ["mlflow-skinny>=3.19", "sqlalchemy>=2.0", "alembic>=1.13"],
        "plot": ["matplotlib>=3.11"],
        "pretrained": ["huggingface_hub>=2.9", "safetensors>=0.8", "tokenizers>=0.20"],
        "s3": ["s3fs"],
        "text": ["tokenizers>=0.20"],
        "video": ["av>=14.1"],
        "wandb": ["wandb>=0.32"],
        "test": [
            "av>=18.1",
            "equinox>=0.13.8",
            "flatbuffers",
            "huggingface_hub>=2.9",
            "matplotlib",
            "openpyxl>=3.1",
            "pytest",
            "pytest-xdist",
            "python-calamine>=0.4",
            "safetensors>=0.8",
            "tensorboard",
            "tokenizers",
        ],
        "peers": [
            *("clu", "datasets", "grain", "ipykernel", "keras"),
            *("lightning", "nbclient", "optuna", "torch", "transformers"),
            *("flask", "flask-cors", "moto[s3]"),  # a local S3 server
        ],
        "dev": ["build", "import-linter", "mypy", "pandas-stubs", "psutil", "ruff", "types-tqdm"],
    },
    entry_points={"console_scripts": ["trainalgo = trainalgo.scripts.cli:main"]},
)
