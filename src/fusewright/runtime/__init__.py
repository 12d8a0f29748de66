"""What running a plan needs: array adapters, device memory, parallel builds and the launcher."""
