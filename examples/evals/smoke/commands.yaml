# Programs, run in a copy of a fixture.
cases:
  - id: sorts-a-file
    name: A command's output and the file that it makes
    mode: subprocess
    difficulty: easy
    tags: [files]
    setup: {fixture: fixture}
    cli: {command: sh, args: [-c, sort -r server.ini | tee sorted.ini]}
    expect:
      stdout: {regex: '\Aport'}
      sideEffects:
        files: [{path: sorted.ini, contains: host = localhost}]
        gitDiff: {changedFiles: [sorted.ini]}

  - id: qi-without-a-model
    name: With no model set, qi says how to set one
    mode: subprocess
    difficulty: easy
    cli: {command: qi, args: [-p, Hello]}
    expect:
      exitCode: 2
      stderr: {contains: qi init}
