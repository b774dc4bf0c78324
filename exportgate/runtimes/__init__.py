"""One file per runtime. A runtime knows only named arrays in and out."""
