"""What goes into a model. A modality reads the user's inputs, has samples of its own, and runs the processor.

prompts.py            text that goes straight to a decoder
  chats.py              with images in it; chat_processor.py runs the processor
text.py               text for an encoder: before a decoder, or to be classified
  sentences.py          as sentence-transformers feeds it
  special_text.py       with names, masks, questions or queries
media.py              what images and recordings share
  images.py             images of one size; image_files.py draws and opens them
  detection_images.py   images that keep their shape
  zero_shot_images.py   images with labels to choose from
  audio.py              recordings that are padded to one length
  whole_recordings.py   recordings at their own length
array_rows.py         rows of arrays, for a module of the user's own

An indented file builds on the one above it. A modality's `read` runs once for a checkpoint, and returns its `Samples`
(pipelines/facts.py explains each field). Its `feeds` runs for each probe, and turns the probe's items into arrays.
"""
