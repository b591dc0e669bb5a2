"""The workings of the clip. Its public face is `paddle_moe.clip`."""
