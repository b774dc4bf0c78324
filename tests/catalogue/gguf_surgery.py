"""Edits to a copy of a GGUF file, by llama.cpp's Python reader and writer, which the product does not use."""

from contextlib import contextmanager

import numpy as np

from exportgate.llamacpp import installation

FILE = "model.gguf"


def gguf_library():
    installation.make_converter_importable()
    import gguf

    return gguf


class Patient:
    """A file's keys and tensors. Change `metadata` and `tensors` at will, and then `save` it."""

    def __init__(self, file):
        reader = gguf_library().GGUFReader(file)
        fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        self.metadata = {key: field.contents() for key, field in fields.items()}
        self._value_types = {key: field.types for key, field in fields.items()}
        # A quantised tensor is bytes, with a row of blocks for each row of weights.
        self.tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
        self._tensor_types = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
        self.architecture = self.metadata["general.architecture"]

    def save(self, file, tensors_per_part=0):
        gguf = gguf_library()
        writer = gguf.GGUFWriter(file, self.architecture, split_max_tensors=tensors_per_part)
        for key, value in self.metadata.items():
            value_type, *item_types = self._value_types.get(key) or [gguf.GGUFValueType.get_type(value)]
            if key != "general.architecture":
                writer.add_key_value(key, value, value_type, *item_types)
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, tensor, raw_dtype=self._tensor_types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


@contextmanager
def operate(source, folder):
    patient = Patient(source / FILE)
    yield patient
    folder.mkdir(parents=True)
    patient.save(folder / FILE)
