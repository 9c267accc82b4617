"""The Serve deployments, gateway and replica, and how they are rolled out."""
