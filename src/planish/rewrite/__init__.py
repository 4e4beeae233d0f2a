"""What every pass needs: uses, matching, replacing and the driver."""
