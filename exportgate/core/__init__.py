"""What every layer uses: errors, digests, files, library versions and hardware."""
