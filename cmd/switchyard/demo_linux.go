package main

import "github.com/switchyard-proxy/switchyard/internal/demo"

var runDemo = demo.Run
