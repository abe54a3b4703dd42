"""Where a loader stands, and where a save resumes. It knows nothing of datasets."""
