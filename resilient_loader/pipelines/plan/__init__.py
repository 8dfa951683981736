"""What each of grain's stages is, the plan of a pipeline, and grain's private names."""
