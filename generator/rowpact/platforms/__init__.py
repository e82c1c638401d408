"""Where jobs run. Each platform is a folder that implements the protocol in base.py."""
