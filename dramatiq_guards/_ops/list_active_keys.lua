-- One page of the keys that have a state, or lately had one.
-- Input:  cursor, start and part (see scanning.lua); and thorough: whether to search the whole database, which also
--         finds the states that only workers of format 1 have written
-- Reply:  cursor, and rows: the keys
local reply = require('reply')
local request = require('request')
local scanning = require('scanning')

if request.input.thorough then
  local cursor, keys = scanning.names_after(request.shared_prefix .. 'state:', 1000)
  return reply.with({cursor = cursor, rows = reply.list(keys)})
end
local cursor, entries = scanning.entries('ZSCAN', request.prefix .. 'idle')
local keys = {}
for index, entry in ipairs(entries) do keys[index] = entry[1] end
return reply.with({cursor = cursor, rows = reply.list(keys)})
