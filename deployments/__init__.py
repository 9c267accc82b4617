"""The Serve application: a gateway that speaks the protocols, and the groups behind it."""
