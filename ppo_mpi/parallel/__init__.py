"""Communication. The only importer of mpi4py; it knows nothing of learning."""
