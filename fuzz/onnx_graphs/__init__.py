"""Builds ONNX graphs from the operator schemas, and compares tenfuse with ONNX Runtime on them.

See docs/testing.md.
"""

import os

# This must come before ONNX Runtime is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
