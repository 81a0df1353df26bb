"""Models in other libraries' formats: Hugging Face's BERT in, TFLite and Keras files out.

Every conversion is checked by its outputs before its files appear. See docs/import-export.md.
"""

from tpu_trainer.formats.bert.convert import BertConversion, convert_bert
from tpu_trainer.formats.keras_file.export import KerasFile, export_keras_model
from tpu_trainer.formats.tflite import TFLiteFile, convert_to_tflite

__all__ = [
    "BertConversion",
    "KerasFile",
    "TFLiteFile",
    "convert_bert",
    "convert_to_tflite",
    "export_keras_model",
]
