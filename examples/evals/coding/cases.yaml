# Ten small tasks for a real model. Each is judged by tests that the model never sees:
#   qi eval run examples/evals/coding --allow-real-model --sandbox workspace-write
cases:
  - id: paging
    <<: &task
      mode: real
      real:
        tools: [read, ls, find, grep, write, edit, bash]
        maxSteps: 20
        timeoutMs: 300000
    difficulty: easy
    tags: [bug]
    prompt: >-
      The last page of a list is sometimes missing, and page 1 does not start with the first item.
      Fix paging.py.
    setup: {fixture: fixtures/paging}
    verify:
      <<: &unittest
        command: python3
        # With -I, a file of the model's cannot stand in for unittest.
        args: [-I, -m, unittest, discover, -p, test_task.py]
        # Code that exits or skips as it is imported gives 0 too.
        stderr: {regex: '^Ran [1-9].*\n\nOK$'}
      files: tests/paging

  - id: shared-cart
    <<: *task
    difficulty: easy
    tags: [bug]
    prompt: >-
      A new Cart sometimes has the items of an earlier one, and adding to a cart changes the list
      that it was made from. Fix cart.py.
    setup: {fixture: fixtures/shared-cart}
    verify: {<<: *unittest, files: tests/shared-cart}

  - id: slugify
    <<: *task
    difficulty: easy
    tags: [feature]
    prompt: >-
      Write slugify in text.py, as its docstring describes it.
    setup: {fixture: fixtures/slugify}
    verify: {<<: *unittest, files: tests/slugify}

  - id: quoted-csv
    <<: *task
    difficulty: medium
    tags: [bug]
    prompt: >-
      parse in contacts.py breaks on quoted fields, which may hold commas, doubled quotes and line
      breaks. It should also pass over blank lines. Fix it.
    setup: {fixture: fixtures/quoted-csv}
    verify: {<<: *unittest, files: tests/quoted-csv}

  - id: top-flag
    <<: *task
    difficulty: medium
    tags: [feature]
    prompt: >-
      Give words.py an option --top N, which shows only the N most common words. An N that is not
      a whole number above 0 is a usage error, with exit code 2.
    setup: {fixture: fixtures/top-flag}
    verify: {<<: *unittest, files: tests/top-flag}

  - id: rename
    <<: *task
    difficulty: medium
    tags: [refactor, multi-file]
    prompt: >-
      Rename the function calc to with_tax throughout the package shop. Keep no alias.
    setup: {fixture: fixtures/rename}
    verify: {<<: *unittest, files: tests/rename}

  - id: extract
    <<: *task
    difficulty: easy
    tags: [refactor]
    prompt: >-
      The two functions in accounts.py clean and check an address in the same way. Move that into a
      function normalize(email), which returns the clean address, and have both call it.
    setup: {fixture: fixtures/extract}
    verify: {<<: *unittest, files: tests/extract}

  - id: lru-cache
    <<: *task
    difficulty: medium
    tags: [bug]
    prompt: >-
      The Cache in cache.py does not drop the value that its docstring says it drops. Fix it.
    setup: {fixture: fixtures/lru-cache}
    verify: {<<: *unittest, files: tests/lru-cache}

  - id: priority
    <<: *task
    difficulty: hard
    tags: [feature, multi-file]
    prompt: >-
      Give the tasks of the package todo a whole number, priority, which is 0 by default. It must be
      saved and loaded, and files from before must still load. The view shows higher priorities
      first, and otherwise keeps the order and the look that it has.
    setup: {fixture: fixtures/priority}
    verify: {<<: *unittest, files: tests/priority}

  - id: build-order
    <<: *task
    difficulty: hard
    tags: [bug]
    prompt: >-
      order in build.py does not do what its docstring says. It must also take a target that is
      needed but has no entry of its own, and chains of thousands of targets. Fix it.
    setup: {fixture: fixtures/build-order}
    verify: {<<: *unittest, files: tests/build-order}
