"""Decode bytes into arrays: files, tables, audio, images, video, live capture and event recordings."""
