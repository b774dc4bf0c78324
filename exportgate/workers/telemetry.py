"""Importing this turns the libraries' telemetry off. It must come before any of them."""

import os

OPT_OUTS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    # Read by openvino-telemetry, through which OpenVINO and NNCF both report.
    "OPENVINO_TELEMETRY_OPTOUT": "1",
}

os.environ.update(OPT_OUTS)
