#!/usr/bin/env bash
# usage: leave-out.sh COMMAND...
# Runs a GoogleTest without the cases in $LEFT_OUT, whatever filter it has already.
words=()
for word in "$@"; do
  case $word in
    --gtest_filter=*-*) word+=":${LEFT_OUT:-}" ;;
    --gtest_filter=*) word+="-${LEFT_OUT:-}" ;;
  esac
  words+=("$word")
done
GTEST_FILTER=${GTEST_FILTER:--${LEFT_OUT:-}} exec "${words[@]}"
