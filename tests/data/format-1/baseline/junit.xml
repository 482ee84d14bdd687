<?xml version='1.0' encoding='utf-8'?>
<testsuites name="qi eval 20261230T090735-ebbb" tests="2" failures="1" errors="0" skipped="0" time="0.028">
  <testsuite name="qi eval 20261230T090735-ebbb" tests="2" failures="1" errors="0" skipped="0" time="0.028" timestamp="2026-12-30T09:07:35.078458+00:00">
    <testcase classname="scripted" name="kept" time="0.009">
      <system-out>done</system-out>
    </testcase>
    <testcase classname="scripted" name="broken" time="0.007">
      <failure type="final" message="final.contains: it lacks &quot;gold&quot;">final.contains: it lacks "gold"</failure>
      <system-out>done</system-out>
    </testcase>
  </testsuite>
</testsuites>
