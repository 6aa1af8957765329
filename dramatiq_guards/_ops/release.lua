-- Takes a waiter out of its line for an operator, who sends it to the broker and then acknowledges it.
-- A waiter that has a safety copy is only forgotten, because the broker has it already.
-- Input:  id, token
-- Reply:  taken, or forgotten; and the message
local copies = require('copies')
local grants = require('grants')
local records = require('records')
local reply = require('reply')
local request = require('request')
local waiters = require('waiters')

local input = request.input

local answer = reply.once(function()
  local waiter = records.waiters.get(input.id)
  if not waiter or waiter.state == 'taken' then return {has_record = waiter ~= nil}, true end
  if not waiter.copied then return {taken = grants.hand_out(waiter, input.token), has_record = true} end
  waiters.remove(waiter)
  copies.tell_keeper('ask', waiter.origin, waiter.keeper)
  return {forgotten = true, has_record = true}
end)
return {answer, redis.call('GET', records.body_name(input.id)) or ''}
