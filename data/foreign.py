from .as_dataset import as_dataset as as_dataset
