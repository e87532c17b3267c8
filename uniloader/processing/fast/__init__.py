"""Fast paths: what a common processor gives, from pixels that stay `uint8` until they are on the device."""
