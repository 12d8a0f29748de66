"""Works on Dynamo's graph and on AOTAutograd's tracing, so that the ATen graph keeps eager's meaning."""
