"""Models that begin with an encoder of text, images or sound. After it comes a decoder, a classifier, or nothing."""
