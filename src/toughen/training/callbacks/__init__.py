"""Components that extend the training loop through the hooks of `Callback`."""
