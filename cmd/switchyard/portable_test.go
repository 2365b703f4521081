//go:build integration

package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

const module = "github.com/switchyard-proxy/switchyard/"

// listedPackage is part of what "go list -json" prints.
type listedPackage struct {
	ImportPath, Dir string
	GoFiles         []string
	ImportMap       map[string]string
}

// dependencies returns the command's packages on a system, each after its imports.
func dependencies(t *testing.T, system string) (packages []listedPackage) {
	t.Helper()
	var problems bytes.Buffer
	list := exec.Command("go", "list", "-deps", "-buildvcs=false", "-json=ImportPath,Dir,GoFiles,ImportMap")
	list.Env, list.Stderr = append(os.Environ(), "GOOS="+system, "GOARCH=amd64", "CGO_ENABLED=0"), &problems
	output, err := list.Output()
	if err != nil {
		t.Fatalf("go list: %v\n%s", err, &problems)
	}
	for decoder := json.NewDecoder(bytes.NewReader(output)); decoder.More(); {
		var p listedPackage
		if err := decoder.Decode(&p); err != nil {
			t.Fatal(err)
		}
		packages = append(packages, p)
	}
	return packages
}

type importer func(path string) *types.Package

func (i importer) Import(path string) (*types.Package, error) { return i(path), nil }

// The demo brings a part of the lab into the command.
func TestTheCommandLinksNeitherTestingNorTheLabsAPIServer(t *testing.T) {
	for _, p := range dependencies(t, "linux") {
		if p.ImportPath == "testing" || p.ImportPath == module+"test/lab/apiserver" {
			t.Errorf("the command links %s", p.ImportPath)
		}
	}
}

// This checks types from source, which takes seconds. "go vet" would compile
// some 600 packages for each system, which takes minutes.
func TestTheCommandCompilesWithoutTheLabOnOtherSystems(t *testing.T) {
	for _, system := range []string{"darwin", "windows"} {
		t.Run(system, func(t *testing.T) {
			positions, checked := token.NewFileSet(), map[string]*types.Package{"unsafe": types.Unsafe}
			for _, p := range dependencies(t, system) {
				if strings.HasPrefix(p.ImportPath, module+"test/lab") {
					t.Fatalf("the command links %s", p.ImportPath)
				}
				if checked[p.ImportPath] != nil {
					continue
				}
				var files []*ast.File
				for _, name := range p.GoFiles {
					file, err := parser.ParseFile(positions, filepath.Join(p.Dir, name), nil, parser.SkipObjectResolution)
					if err != nil {
						t.Fatal(err)
					}
					files = append(files, file)
				}
				config := types.Config{
					IgnoreFuncBodies: !strings.HasPrefix(p.ImportPath, module),
					Importer:         importer(func(path string) *types.Package { return checked[cmp.Or(p.ImportMap[path], path)] }),
				}
				var err error
				if checked[p.ImportPath], err = config.Check(p.ImportPath, positions, files, nil); err != nil {
					t.Fatal(err)
				}
			}
		})
	}
}
