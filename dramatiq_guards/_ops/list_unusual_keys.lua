-- One page of the keys and scopes that have an open circuit, a pause or an override.
-- Input:  condition: open, paused or overridden; and cursor, start and part (see scanning.lua)
-- Reply:  cursor, and rows: the keys
local reply = require('reply')
local request = require('request')
local scanning = require('scanning')
local unusual = require('unusual')

local cursor, entries = scanning.entries('ZSCAN', unusual[request.input.condition])
local keys = {}
for _, entry in ipairs(entries) do
  if entry[2] > request.now then keys[#keys + 1] = entry[1] end
end
return reply.with({cursor = cursor, rows = reply.list(keys)})
