"""A classifier of images."""

from exportgate.metrics.measure import MEAN_KL, TOP1
from exportgate.tasks.heads.classifier import Classifier


class ImageClassifier(Classifier):
    """A label for each image. Images come in no pairs, so there is no order to keep."""

    metrics = (MEAN_KL, TOP1)
