version: "2"
run:
  build-tags: [e2e, fullkernel, integration, long]
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - forbidigo
    - gocritic
    - intrange
    - misspell
    - nilerr
    - nolintlint
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    forbidigo:
      forbid:
        - pattern: \.Skip(Now|f)?$
          msg: a test that cannot run must fail; use a build tag
  exclusions:
    generated: strict
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/switchyard-proxy/switchyard]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
